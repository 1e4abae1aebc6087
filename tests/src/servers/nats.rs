use std::ops::Deref;

use super::{Server, script};
use crate::free_port;

/// A private `nats-server`.
pub struct Nats(Server);

impl Nats {
    /// Starts one with extra arguments, such as `["--auth", "token"]`.
    pub fn new(arguments: &[&str]) -> Self {
        let port = free_port();
        let mut command = script("nats");
        command.arg(port.to_string()).args(arguments);
        let server = Server::new("nats", port, command);
        server.start();
        Self(server)
    }

    pub fn url(&self) -> String {
        format!("nats://{}", self.address())
    }
}

impl Deref for Nats {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}
