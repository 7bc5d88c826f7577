//! The `[metrics]` section.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::value::parsed_value;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const DEFAULT_PORT: u16 = 9464;

/// The `[metrics]` section. The `cdc` executable serves them, and the pipeline itself does not.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct MetricsConfig {
    /// Where the metrics and the probes are served.
    #[serde(default)]
    pub listen: ListenAddress,
}

parsed_value! {
    /// An address, or a port on loopback.
    ListenAddress(SocketAddr),
    takes_unquoted: true,
    expected: "a port such as 9464, or an address such as \"0.0.0.0:9464\"",
    parse: |text| match text.strip_prefix(':').unwrap_or(text).parse() {
        Ok(port) => Some(SocketAddr::new(LOOPBACK, port)),
        Err(_) => text.to_socket_addrs().ok()?.min(),
    }
}

impl Default for ListenAddress {
    fn default() -> Self {
        Self(SocketAddr::new(LOOPBACK, DEFAULT_PORT))
    }
}
