"""Small models of many architectures, which must keep their bits and fit the peak of their own checkpointing."""
