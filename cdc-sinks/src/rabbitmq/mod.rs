mod address;
mod confirms;
mod frames;
mod link;
mod route;
mod sink;

pub use self::{route::RabbitMqRoute, sink::RabbitMqSink};
