flashgrad_tests(autograd DEVICES)
