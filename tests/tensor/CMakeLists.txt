flashgrad_tests(tensor DEVICES)
