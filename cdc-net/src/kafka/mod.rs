//! What the Kafka sink and the Kafka source share.

mod cluster;
mod headers;
mod producer;

pub use self::{
    cluster::{
        Cluster, REQUEST_TIMEOUT, Reporter, blocking, check_topic, is_topic_letter, partitions_of,
    },
    headers::{BARRIER, Barrier, CASCADE, CascadeHeader, ID, PARTITIONS, VERSION, WAITS},
    producer::{NewTopics, Producer, Record, Sent, headers},
};
