remat_add_layer(allocator
  SOURCES arena.cc window.cc
  LIBRARIES absl::btree absl::function_ref absl::inlined_vector)
