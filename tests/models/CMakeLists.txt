cleave_unit_tests(models)
