"""The federation's own certificate authority, and the TLS certificate that it issues to the server."""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedleaf_common import identity
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files

_AUTHORITY_DAYS = 30 * 365
_SERVER_DAYS = 2 * 365
_BACKDATED = timedelta(days=2)
"""So that a lab whose clock is hours out hears of its clock, not of a certificate."""
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedleaf authority")])
_SERVER = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedleaf server")])


@dataclass(frozen=True)
class Certificates:
    """The files of the authority and of the server's certificate.

    Labs trust the authority, so the server's certificate can be renewed without them.
    """

    folder: Path

    @property
    def authority(self) -> Path:
        """The authority's certificate, which every invite holds."""
        return self.folder / "authority.crt"

    @property
    def server(self) -> Path:
        """The server's key and certificate, in one file so that they always change together."""
        return self.folder / "server.pem"

    @property
    def expires(self) -> datetime:
        """When the server's certificate expires."""
        try:
            identity.load_private(self.server.read_text())
            return x509.load_pem_x509_certificate(self.server.read_bytes()).not_valid_after_utc
        except ValueError as error:
            raise FedleafError(f"{self.server} is damaged. Replace it with `fedleaf server renew`.") from error

    def create(self, host: str) -> None:
        """Make a new authority, and have it issue the server's certificate."""
        key = identity.new_key()
        builder = _builder(_AUTHORITY, key, key, _AUTHORITY_DAYS).add_extension(x509.BasicConstraints(True, 0), True)
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        files.write_atomically(self._authority_key, identity.private_pem(key).encode(), secret=True)
        files.write_atomically(self.authority, _signed(builder.add_extension(usage, True), key))
        self.issue(host)

    def issue(self, host: str) -> None:
        """Give the server a new key and certificate."""
        key = identity.new_key()
        try:
            issuer = identity.load_private(self._authority_key.read_text())
        except ValueError as error:
            raise FedleafError(f"{self._authority_key} is damaged. Restore it from a copy.") from error
        builder = (
            _builder(_SERVER, key, issuer, _SERVER_DAYS)
            .add_extension(x509.BasicConstraints(False, None), True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
            .add_extension(x509.SubjectAlternativeName([_name(host)]), False)
        )
        files.write_atomically(self.server, identity.private_pem(key).encode() + _signed(builder, issuer), secret=True)

    @property
    def _authority_key(self) -> Path:
        return self.folder / "authority.key"


def _builder(
    subject: x509.Name, key: identity.PrivateKey, issuer: identity.PrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(_AUTHORITY, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _BACKDATED)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key()), False)
    )


def _signed(builder: x509.CertificateBuilder, issuer: identity.PrivateKey) -> bytes:
    return builder.sign(issuer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
