"""TLS from one shared key. Both sides derive the same certificate from it, and trust only that one."""

import contextlib
import datetime
import functools
import hashlib
import os
import ssl

from rollstore._base.names import require


@functools.lru_cache(maxsize=8)
def _identity(key: str) -> tuple[bytes, bytes]:
    """The certificate and its private key."""
    require("cryptography", "a rollstore:// URL")
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    # Whoever connects sees the certificate, so each guess at the key is made costly.
    seed = hashlib.scrypt(key.encode(errors="replace"), salt=b"rollstore", n=1 << 14, r=8, p=1, dklen=32)
    private = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "rollstore")])
    certificate = x509.CertificateBuilder(
        name, name, private.public_key(), 1, datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    ).sign(private, None)
    return certificate.public_bytes(forms.Encoding.PEM), private.private_bytes(
        forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
    )


def context(key: str, for_server: bool) -> ssl.SSLContext:
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if for_server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version, made.check_hostname = ssl.TLSVersion.TLSv1_3, False
    made.verify_mode = ssl.CERT_REQUIRED
    if for_server:
        made.num_tickets = 0
    certificate, private = _identity(key)
    made.load_verify_locations(cadata=certificate.decode())
    with contextlib.ExitStack() as pipes:
        # `ssl` loads only from files. Through pipes, the private key never touches a disk.
        paths = []
        for content in (certificate, private):
            readable, writable = os.pipe()
            pipes.callback(os.close, readable)
            with open(writable, "wb") as pipe:
                pipe.write(content)
            paths.append(f"/dev/fd/{readable}")
        made.load_cert_chain(*paths)
    return made
