cleave_unit_tests(comm)
