"""`python as_in_docker.py COMMAND...` runs it with no capabilities, and forbids what Docker does.

Docker's default profile refuses, among others, `unshare`, `setns` and `pidfd_getfd`.
"""

import ctypes
import errno
import os
import struct
import sys

FORBIDDEN = {"x86_64": (272, 308, 438), "aarch64": (97, 268, 438)}[os.uname().machine]
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL_WITH = 0x7FFF0000, 0x00050000
SET_SECCOMP, MODE_FILTER = 22, 2

lines = [(LOAD, 0, 0, 0)]
for number in FORBIDDEN:
    lines += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL_WITH | errno.EPERM)]
lines.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
program = struct.pack("HP", len(lines), ctypes.addressof(code))
assert ctypes.CDLL(None).prctl(SET_SECCOMP, ctypes.c_ulong(MODE_FILTER), program) == 0
os.execvp("setpriv", ["setpriv", "--bounding-set=-all", "--inh-caps=-all", *sys.argv[1:]])
