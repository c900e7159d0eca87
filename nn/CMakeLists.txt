remat_add_layer(nn
  SOURCES
    bounded_json.cc checkpoint.cc clip.cc conv_layers.cc data.cc early_files.cc layers.cc load_state.cc module.cc
    norm_layers.cc optim.cc safetensors.cc schedules.cc shards.cc stored_dtypes.cc tensor_slot.cc
  USES ops
  LIBRARIES ZLIB::ZLIB)
