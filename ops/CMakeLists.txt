flashgrad_layer(ops *.cpp)
flashgrad_precompile(flashgrad_ops)
