"""The second file of a vision model, `mmproj-….gguf`: llama.cpp's names for a tower's tensors, and its keys."""
