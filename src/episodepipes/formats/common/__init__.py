"""What several formats share: zip, npy, pickles, pictures and named arrays."""
