"""Another user, who keeps trying each port of the test's own network until the file `end` exists.

It also tries those in the file `ports`. It prints the ports that it tried, and those that answered.
"""

import json
import os
import select
import socket
import time
from pathlib import Path

NOBODY = 65534
LISTENING = "0A"

os.chmod(".", 0o755)
"localhost".encode("idna")  # As this user, Python may be unable to read its own modules.
os.setgid(NOBODY)
os.setuid(NOBODY)
print("Ready", flush=True)

tried, answered, open_streams = set(), set(), {}
while not Path("end").exists():
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
    ports = {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == LISTENING}
    if Path("ports").exists():
        ports |= set(map(int, Path("ports").read_text().split()))
    for port in ports - set(open_streams.values()):
        tried.add(port)
        try:
            stream = socket.create_connection(("127.0.0.1", port), timeout=1)
            if stream.getsockname() != stream.getpeername():  # TCP can connect to itself.
                stream.sendall(b"GET /a/b HTTP/1.0\r\n\r\n")
                open_streams[stream] = port
        except OSError:
            pass
    time.sleep(0.02)
    for stream in select.select(open_streams, [], [], 0)[0]:
        port = open_streams.pop(stream)
        try:
            if stream.recv(1):
                answered.add(port)
        except OSError:
            pass
        stream.close()
print(json.dumps({"tried": sorted(tried), "answered": sorted(answered)}))
