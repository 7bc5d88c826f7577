//! AWS's keys and signatures.

mod keys;
#[cfg(feature = "aws")]
mod signing;

pub use self::keys::{AwsKeys, has_keys, with_client};
#[cfg(feature = "aws")]
pub use self::signing::{RdsIam, SigV4};
