cleave_unit_tests(engine)
