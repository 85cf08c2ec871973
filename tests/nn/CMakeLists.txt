flashgrad_tests(nn DEVICES)
