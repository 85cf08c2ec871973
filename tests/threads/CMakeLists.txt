flashgrad_tests(threads)
