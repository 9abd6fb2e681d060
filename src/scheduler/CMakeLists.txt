cleave_layer(scheduler cleave_plan)
