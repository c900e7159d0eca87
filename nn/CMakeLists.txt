remat_add_layer(nn
  SOURCES checkpoint.cc data.cc layers.cc module.cc optim.cc safetensors.cc
  USES ops
  LIBRARIES ZLIB::ZLIB)
