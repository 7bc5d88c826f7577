//! Handshakes of TLS 1.3 with a server whose key is for RSA-PSS alone, which rustls lacks.
//!
//! Its signatures are those of a plain RSA key. Only the names of the key and the scheme differ.

use der::{
    Decode, Reader,
    asn1::{AnyRef, BitStringRef},
};
use rustls::{
    CertificateError, DigitallySignedStruct, SignatureScheme,
    client::danger::HandshakeSignatureValid, crypto::WebPkiSupportedAlgorithms,
    pki_types::CertificateDer, server::ParsedCertificate,
};

/// `rsa_pss_pss_sha256` and so on (RFC 8446), each with its twin for a plain RSA key.
pub(crate) const SCHEMES: [(SignatureScheme, SignatureScheme); 3] = [
    (SignatureScheme::Unknown(0x0809), SignatureScheme::RSA_PSS_SHA256),
    (SignatureScheme::Unknown(0x080a), SignatureScheme::RSA_PSS_SHA384),
    (SignatureScheme::Unknown(0x080b), SignatureScheme::RSA_PSS_SHA512),
];

/// There is no verdict on a signature of another scheme.
pub(crate) fn verify(
    message: &[u8],
    certificate: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
    algorithms: &WebPkiSupportedAlgorithms,
) -> Option<Result<HandshakeSignatureValid, rustls::Error>> {
    let (_, twin) = SCHEMES.iter().find(|(scheme, _)| *scheme == signed.scheme)?;
    let algorithm = algorithms.mapping.iter().find(|(scheme, _)| scheme == twin)?.1.first()?;
    Some(ParsedCertificate::try_from(certificate).and_then(|certificate| {
        let info = certificate.subject_public_key_info();
        let key = public_key(&info).map_err(|_| CertificateError::BadEncoding)?;
        algorithm
            .verify_signature(key, message, signed.signature())
            .map_err(|_| CertificateError::BadSignature)?;
        Ok(HandshakeSignatureValid::assertion())
    }))
}

fn public_key(subject_public_key_info: &[u8]) -> der::Result<&[u8]> {
    AnyRef::from_der(subject_public_key_info)?.sequence(|fields| {
        let _algorithm: AnyRef<'_> = fields.decode()?;
        Ok(fields.decode::<BitStringRef<'_>>()?.raw_bytes())
    })
}
