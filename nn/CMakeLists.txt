remat_add_layer(nn
  SOURCES
    checkpoint.cc clip.cc conv_layers.cc data.cc layers.cc module.cc norm_layers.cc optim.cc safetensors.cc
    schedules.cc shards.cc stored_dtypes.cc
  USES ops
  LIBRARIES ZLIB::ZLIB)
