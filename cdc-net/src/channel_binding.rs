//! The hash of a server's certificate that ties a login to its TLS session (RFC 5929).

use der::{
    Decode, Reader, SliceReader, Tag, TagNumber, Tagged,
    asn1::{AnyRef, ObjectIdentifier},
};
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512, Sha512_224, Sha512_256};
use sha3::{Sha3_224, Sha3_256, Sha3_384, Sha3_512};

const RSA_PSS: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.10");
const SHA1: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.14.3.2.26");

type Hash = fn(&[u8]) -> Vec<u8>;

/// Each hash, with its own identifier and those of the RSA, ECDSA and DSA signatures that use it.
#[rustfmt::skip]
const HASHES: [(Hash, &[&str]); 12] = [
    // SHA-256 stands in for MD5 and SHA-1.
    (hash::<Sha256>, &["1.2.840.113549.2.5", "1.2.840.113549.1.1.4"]),
    (hash::<Sha256>, &["1.3.14.3.2.26", "1.2.840.113549.1.1.5", "1.2.840.10045.4.1", "1.2.840.10040.4.3"]),
    (hash::<Sha224>, &["2.16.840.1.101.3.4.2.4", "1.2.840.113549.1.1.14", "1.2.840.10045.4.3.1", "2.16.840.1.101.3.4.3.1"]),
    (hash::<Sha256>, &["2.16.840.1.101.3.4.2.1", "1.2.840.113549.1.1.11", "1.2.840.10045.4.3.2", "2.16.840.1.101.3.4.3.2"]),
    (hash::<Sha384>, &["2.16.840.1.101.3.4.2.2", "1.2.840.113549.1.1.12", "1.2.840.10045.4.3.3", "2.16.840.1.101.3.4.3.3"]),
    (hash::<Sha512>, &["2.16.840.1.101.3.4.2.3", "1.2.840.113549.1.1.13", "1.2.840.10045.4.3.4", "2.16.840.1.101.3.4.3.4"]),
    (hash::<Sha512_224>, &["2.16.840.1.101.3.4.2.5", "1.2.840.113549.1.1.15"]),
    (hash::<Sha512_256>, &["2.16.840.1.101.3.4.2.6", "1.2.840.113549.1.1.16"]),
    (hash::<Sha3_224>, &["2.16.840.1.101.3.4.2.7", "2.16.840.1.101.3.4.3.13", "2.16.840.1.101.3.4.3.9", "2.16.840.1.101.3.4.3.5"]),
    (hash::<Sha3_256>, &["2.16.840.1.101.3.4.2.8", "2.16.840.1.101.3.4.3.14", "2.16.840.1.101.3.4.3.10", "2.16.840.1.101.3.4.3.6"]),
    (hash::<Sha3_384>, &["2.16.840.1.101.3.4.2.9", "2.16.840.1.101.3.4.3.15", "2.16.840.1.101.3.4.3.11", "2.16.840.1.101.3.4.3.7"]),
    (hash::<Sha3_512>, &["2.16.840.1.101.3.4.2.10", "2.16.840.1.101.3.4.3.16", "2.16.840.1.101.3.4.3.12", "2.16.840.1.101.3.4.3.8"]),
];

fn hash<D: Digest>(bytes: &[u8]) -> Vec<u8> {
    D::digest(bytes).to_vec()
}

/// The `tls-server-end-point` of a DER certificate: its digest by the hash that it was signed with.
/// There is none if the signature names no hash, as Ed25519 does not.
pub fn server_end_point(certificate: &[u8]) -> Option<Vec<u8>> {
    let algorithm = signature_algorithm(certificate).ok()?.to_string();
    let (hash, _) = HASHES.iter().find(|(_, algorithms)| algorithms.contains(&&*algorithm))?;
    Some(hash(certificate))
}

/// For RSA-PSS, it is the hash in the signature's parameters.
fn signature_algorithm(certificate: &[u8]) -> der::Result<ObjectIdentifier> {
    let mut certificate = contents(AnyRef::from_der(certificate)?)?;
    let _signed_part: AnyRef<'_> = certificate.decode()?;
    let mut algorithm = contents(certificate.decode()?)?;
    let identifier = algorithm.decode()?;
    if identifier != RSA_PSS {
        return Ok(identifier);
    }
    let mut parameters = contents(algorithm.decode()?)?;
    if parameters.is_finished() {
        return Ok(SHA1);
    }
    let first: AnyRef<'_> = parameters.decode()?;
    match first.tag() {
        Tag::ContextSpecific { number: TagNumber(0), .. } => {
            contents(contents(first)?.decode()?)?.decode()
        }
        _ => Ok(SHA1),
    }
}

fn contents(value: AnyRef<'_>) -> der::Result<SliceReader<'_>> {
    SliceReader::new(value.value())
}
