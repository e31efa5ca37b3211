"""Request and reply bodies in each of their forms: the protocol's, .npy, and multipart."""
