//! What the URLs of servers and handlers must look like.

use crate::setting::Setting;
use crate::{Error, Secret};

pub(crate) fn check_http_url(url: &str) -> Result<String, String> {
    let url = check_scheme(url, "http https")?;
    url::Url::parse(&url).map_err(|problem| format!("is not a URL: {problem}"))?;
    Ok(url)
}

/// Checks that the URL starts with one of `schemes`, which are separated by spaces.
pub(crate) fn check_scheme(url: &str, schemes: &str) -> Result<String, String> {
    let schemes: Vec<&str> = schemes.split_whitespace().collect();
    let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
    let scheme = scheme.to_lowercase();
    if !schemes.contains(&scheme.as_str()) {
        return Err(format!("must start with {}://", schemes.join(":// or ")));
    }
    if rest.is_empty() {
        return Err(format!("names no host after {scheme}://"));
    }
    Ok(format!("{scheme}://{rest}"))
}

/// Refuses a certificate beside a URL without TLS, where it would only seem to protect something.
pub(crate) fn require_tls(file: &Setting, url: &Secret, scheme: &str) -> Result<(), Error> {
    if file.is_written && url.literal().is_some_and(|url| !url.starts_with(scheme)) {
        return Err(
            file.error(format!("has no effect without TLS; start the url with {scheme}://"))
        );
    }
    Ok(())
}
