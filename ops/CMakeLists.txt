flashgrad_layer(ops *.cpp)
