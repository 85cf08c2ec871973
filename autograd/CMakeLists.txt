flashgrad_layer(autograd *.cpp)
