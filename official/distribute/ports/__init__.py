"""Keeps the other users of a machine from the ports of the workers that the launcher starts.

gRPC, Gloo and NCCL listen on TCP and ask for no password, and whoever reaches TensorFlow's port can
run code. None of them can be told to use a Unix socket. So the workers get either a network
namespace of their own (`namespace`), or a gate that admits only their own connections (`gate`).
"""
