cleave_layer(worker cleave_blocks)
