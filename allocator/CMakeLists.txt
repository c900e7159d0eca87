remat_add_layer(allocator
  SOURCES arena.cc window.cc
  LIBRARIES absl::btree absl::inlined_vector)
