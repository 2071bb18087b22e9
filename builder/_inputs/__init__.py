"""What a build read: the toolchain and each kernel's sources, by their hashes."""
