use super::{Server, script};
use crate::{curl, free_port, scratch_dir, wait};

/// A private Jaeger. Only `./run test --full` builds it.
pub struct Jaeger {
    grpc: Server,
    pub http_port: u16,
    /// The root of its query API.
    pub query_url: String,
}

impl Jaeger {
    /// Starts one with extra arguments, such as `--set=KEY=VALUE`.
    pub fn new(arguments: &[String]) -> Self {
        let ports @ [grpc, http_port, query, _] = [(); 4].map(|()| free_port());
        let mut command = script("jaeger");
        command.arg(scratch_dir("jaeger")).args(ports.map(|port| port.to_string())).args(arguments);
        let grpc = Server::new("jaeger", grpc, command);
        grpc.start();
        let query_url = format!("http://127.0.0.1:{query}");
        wait::some("Jaeger's query API", || curl(&[&format!("{query_url}/api/services")]));
        Self { grpc, http_port, query_url }
    }

    pub fn grpc_port(&self) -> u16 {
        self.grpc.port()
    }
}
