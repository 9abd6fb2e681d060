cleave_unit_tests(base)
