//! Whether a request that got no answer has reached the handler.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::time::Duration;

use reqwest::Url;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// How long a connection that is sent nothing is watched.
const PROBE: Duration = Duration::from_millis(250);

/// It was never written, or TLS refused it.
pub(super) fn was_not_sent(error: &reqwest::Error) -> bool {
    let is_refusal = |cause: &(dyn Error + 'static)| {
        let tls = cause.downcast_ref::<io::Error>().and_then(|io| io.get_ref()?.downcast_ref());
        cause.downcast_ref().is_some_and(hyper::Error::is_canceled)
            || matches!(tls, Some(rustls::Error::AlertReceived(alert)) if is_of_handshake(*alert))
    };
    error.is_connect() || causes(error).any(is_refusal)
}

/// Under TLS 1.3 a client hears that its certificate is missing only after it has begun to write.
fn is_of_handshake(alert: rustls::AlertDescription) -> bool {
    use rustls::AlertDescription::{BadCertificate, CertificateRequired, HandshakeFailure};
    matches!(alert, CertificateRequired | BadCertificate | HandshakeFailure)
}

/// A server's system resets a connection that is closed before all of the request was read.
pub(super) fn was_reset(error: &reqwest::Error) -> bool {
    let mut kinds = causes(error).filter_map(|cause| cause.downcast_ref().map(io::Error::kind));
    kinds.any(|kind| matches!(kind, ErrorKind::ConnectionReset | ErrorKind::BrokenPipe))
}

/// Whether the server takes connections and closes them unasked, as a port forwarder does while
/// nothing is behind it.
pub(super) async fn hangs_up_on_everyone(url: &Url) -> bool {
    let probe = async {
        let address = format!("{}:{}", url.host_str()?, url.port_or_known_default()?);
        let mut stream = TcpStream::connect(address).await.ok()?;
        Some(!matches!(stream.read(&mut [0]).await, Ok(1..)))
    };
    timeout(PROBE, probe).await == Ok(Some(true))
}

fn causes(error: &reqwest::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(error.source(), |&cause| cause.source())
}
