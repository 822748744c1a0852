"""What a process runs on: devices, clusters, signals, threads and the compilation cache."""
