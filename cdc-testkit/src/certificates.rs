use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair,
    PKCS_ECDSA_P384_SHA384,
};

use crate::Scratch;

/// Writes the authority `NAME.pem` with its `.key`, and `NAME-leaf.pem` and `.key`, which it signed.
/// Both are for localhost, and the leaf's common name is `leaf`.
pub fn write_certificates(scratch: &Scratch, name: &str) {
    let named = |common_name: &str| {
        let mut parameters = CertificateParams::new(["localhost".into()]).unwrap();
        parameters.distinguished_name.push(DnType::CommonName, common_name);
        parameters
    };
    let mut parameters = named(name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let key = KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384).unwrap();
    scratch.write(&format!("{name}.key"), key.serialize_pem());
    let authority = CertifiedIssuer::self_signed(parameters, key).unwrap();
    scratch.write(&format!("{name}.pem"), authority.pem());

    let key = KeyPair::generate().unwrap();
    scratch.write(
        &format!("{name}-leaf.pem"),
        named("leaf").signed_by(&key, &authority).unwrap().pem(),
    );
    scratch.write(&format!("{name}-leaf.key"), key.serialize_pem());
}
