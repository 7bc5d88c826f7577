//! Checks the RSA key with which a login encrypts its password when there is no TLS.
//!
//! mysql_common panics on a key that is cut short, or too small for the password.

use cdc_core::{Error, Result};
use der::{
    Decode, SliceReader,
    asn1::{AnyRef, BitStringRef, UintRef},
};
use mysql_common::crypto::der::{PubKeyFileType, pem_to_der};

use crate::wire::malformed;

/// What OAEP with SHA-1 adds, and the zero that ends the password.
const PADDING_BYTES: usize = 42 + 1;
/// OpenSSL's limit of 16,384 bits. A larger key could keep the thread busy for hours.
const MAX_KEY_BYTES: usize = 2048;

/// Accepts a challenge that is not a PEM key, since mysql_common does not parse that any further.
pub(super) fn validate(challenge: &[u8], password: &[u8]) -> Result<()> {
    let Ok((key, format)) = pem_to_der(challenge) else { return Ok(()) };
    let (modulus, exponent) = numbers(&key, format)
        .map_err(|cause| malformed(&format!("the server's RSA public key: {cause}")))?;
    if modulus.len().max(exponent.len()) > MAX_KEY_BYTES {
        return Err(malformed("the server's RSA public key has over 16,384 bits"));
    }
    // mysql_common does not count a first byte that has only one bit.
    let key_bytes = modulus.strip_prefix(&[1]).unwrap_or(modulus).len();
    if key_bytes < password.len() + PADDING_BYTES {
        return Err(Error::fatal("the password is too long for the server's RSA public key")
            .with_hint("connect with TLS, or use a shorter password"));
    }
    Ok(())
}

/// The modulus and the exponent, without leading zeros.
fn numbers(mut key: &[u8], format: PubKeyFileType) -> der::Result<(&[u8], &[u8])> {
    let fields_of = |sequence| SliceReader::new(AnyRef::from_der(sequence)?.value());
    if format == PubKeyFileType::Pkcs8 {
        let mut fields = fields_of(key)?;
        let _algorithm = AnyRef::decode(&mut fields)?;
        key = BitStringRef::decode(&mut fields)?.raw_bytes();
    }
    let mut fields = fields_of(key)?;
    Ok((UintRef::decode(&mut fields)?.as_bytes(), UintRef::decode(&mut fields)?.as_bytes()))
}
