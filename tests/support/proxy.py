"""nginx on loopback, set up as an operator would to serve a controller under a prefix."""

import contextlib
import shutil
import socket
import subprocess

import pytest

from tests.support.processes import wait_until

# With no more than this, nginx rewrites the Host header. All else that is asked for gets a 404.
_CONFIGURATION = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {certificate}; ssl_certificate_key {certificate};
        location /tools/dumpd/ {{ proxy_pass {upstream}/; }}
        location / {{ return 404; }}
    }}
}}
"""


@contextlib.contextmanager
def behind_nginx(folder, upstream, certificate):
    """Gives the controller's address there. TLS ends at the proxy."""
    if (nginx := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")) is None:
        pytest.skip("needs nginx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(_CONFIGURATION.format(port=port, upstream=upstream, certificate=certificate))
    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until((folder / "nginx.pid").exists, timeout=60)  # It writes this once it listens.
            yield f"https://127.0.0.1:{port}/tools/dumpd/"
        finally:
            process.kill()
