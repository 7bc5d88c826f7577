use cdc_testkit::{
    ClickHouse, Dialect, Kafka, MySql, OpenSearch, Postgres, RabbitMq, Scratch, Server,
};
use fastrand::Rng;

use super::Side;

pub(super) struct Servers {
    pub(super) mysql: MySql,
    pub(super) postgres: Postgres,
    pub(super) clickhouse: ClickHouse,
    pub(super) search: OpenSearch,
    pub(super) kafka: Kafka,
    pub(super) rabbitmq: RabbitMq,
}

impl Servers {
    pub(super) fn start() -> Self {
        Self {
            mysql: MySql::start(MySql::GTID),
            postgres: Postgres::start(Postgres::usual(), &[]),
            clickhouse: ClickHouse::start(),
            search: OpenSearch::start(),
            kafka: Kafka::start(),
            rabbitmq: RabbitMq::start_in(Scratch::new()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    KillPipeline,
    CutConnections,
    StallConnections,
    RestartSource,
    KillClickHouse,
    KillSearch,
    KillKafka,
    KillRabbitMq,
}

impl Fault {
    /// The servers that take long to start are killed least often.
    pub(super) fn choose(random: &mut Rng) -> Self {
        match random.u8(..200) {
            0..96 => Self::KillPipeline,
            96..156 => Self::CutConnections,
            156..180 => Self::StallConnections,
            180..189 => Self::RestartSource,
            189..197 => Self::KillClickHouse,
            197 => Self::KillSearch,
            198 => Self::KillKafka,
            _ => Self::KillRabbitMq,
        }
    }

    pub(super) async fn strike(self, side: &mut Side, servers: &mut Servers, random: &mut Rng) {
        let proxy = random.choice(&side.proxies).unwrap();
        match self {
            Self::KillPipeline => {
                side.pipeline.signal("KILL");
                side.pipeline = side.source.spawn();
            }
            Self::CutConnections => proxy.cut(),
            Self::StallConnections => proxy.freeze(),
            Self::RestartSource => {
                match side.source.dialect {
                    Dialect::MySql => servers.mysql.restart(random.bool()).await,
                    Dialect::Postgres => servers.postgres.restart(random.bool()).await,
                }
                side.source.reconnect().await;
            }
            Self::KillClickHouse => {
                servers.clickhouse.kill();
                servers.clickhouse.launch();
            }
            Self::KillSearch => {
                servers.search.kill();
                servers.search.launch();
            }
            Self::KillKafka => {
                servers.kafka.kill();
                servers.kafka.launch();
            }
            Self::KillRabbitMq => {
                servers.rabbitmq.kill();
                servers.rabbitmq.launch();
            }
        }
    }
}
