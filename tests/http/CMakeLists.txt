cleave_unit_tests(http)
