//! TLS in front of a server that has none.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::{Handler, Identity, free_port, sandbox, wait};

/// Serves a [`Handler`] over HTTPS, until it is dropped.
pub struct Https {
    port: u16,
    _server: Runtime,
}

impl Https {
    pub fn before(handler: &Handler, identity: &Identity) -> Self {
        let certificate = CertificateDer::from_pem_file(&identity.certificate).unwrap();
        let key = PrivateKeyDer::from_pem_file(&identity.key).unwrap();
        #[expect(deprecated, reason = "ring is the provider that Offramp is built with")]
        let config = ServerConfig::builder_with_provider(crypto::ring::default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let acceptor = Arc::new(config.with_single_cert(vec![certificate], key).unwrap()).into();
        let upstream = handler.url().parse::<axum::http::Uri>().unwrap().port_u16().unwrap();
        let (port, server) = (free_port(), wait::background_runtime());
        server.spawn(accept(sandbox::listen(port), acceptor, upstream));
        Self { port, _server: server }
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}/", self.port)
    }
}

async fn accept(
    listener: std::net::TcpListener,
    tls: TlsAcceptor,
    upstream: u16,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    loop {
        let handshake = tls.accept(listener.accept().await?.0);
        tokio::spawn(async move {
            let mut client = handshake.await?;
            let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, upstream)).await?;
            tokio::io::copy_bidirectional(&mut client, &mut server).await
        });
    }
}
