mod address;
mod errors;
mod progress;
mod publisher;
mod route;
mod sink;
mod transport;

pub use self::{route::RabbitMqRoute, sink::RabbitMqSink};
