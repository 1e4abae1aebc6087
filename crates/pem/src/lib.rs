//! Reads certificates and keys from PEM files. Internal: nothing here is a stable API.
//!
//! An error names the file, the cause and the remedy. It never quotes the file, which may hold a
//! private key. Callers add the name of their setting.

use std::io;
use std::path::{Path, PathBuf};

use rustls_pki_types::pem::{self, PemObject};
use rustls_pki_types::{CertificateDer, PrivateKeyDer};

/// Why a PEM file cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {cause}", path.display())]
pub struct Error {
    path: PathBuf,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("{0}; check the path, and that this user may read the file")]
    Unreadable(io::Error),
    #[error("it holds no PEM certificate; give a file with a BEGIN CERTIFICATE line")]
    NoCertificate,
    #[error("it holds no PEM private key; give a file with a BEGIN PRIVATE KEY line")]
    NoKey,
    #[error("its key is encrypted; write a decrypted copy with `openssl pkey`")]
    EncryptedKey,
    #[error("a PEM section in it is damaged or cut short; copy the file again")]
    Damaged,
}

/// The certificates of one file, of which there is at least one.
pub struct Certificates {
    /// The file as UTF-8, for libraries that parse PEM themselves.
    pub pem: Vec<u8>,
    pub der: Vec<CertificateDer<'static>>,
}

pub fn read_certificates(path: &Path) -> Result<Certificates, Error> {
    read(path, |text| {
        let der: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
        match der {
            Ok(der) if der.is_empty() => Err(Cause::NoCertificate),
            Ok(der) => Ok(Certificates { pem: text.into(), der }),
            Err(_) => Err(Cause::Damaged),
        }
    })
}

/// Gives the file as UTF-8, if it holds a private key that is not encrypted.
pub fn read_private_key(path: &Path) -> Result<Vec<u8>, Error> {
    read(path, |text| match PrivateKeyDer::from_pem_slice(text.as_bytes()) {
        Ok(_) => Ok(text.into()),
        // PKCS #8 has this word in its label, and OpenSSL's older format has it in a header.
        Err(_) if text.contains("ENCRYPTED") => Err(Cause::EncryptedKey),
        Err(pem::Error::NoItemsFound) => Err(Cause::NoKey),
        Err(_) => Err(Cause::Damaged),
    })
}

fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T, Cause>) -> Result<T, Error> {
    std::fs::read(path)
        .map_err(Cause::Unreadable)
        // Comments between the sections may be in any encoding. A byte that is replaced inside a
        // section is not Base64, so the parser refuses it.
        .and_then(|bytes| parse(&offramp_core::text::decode_lossy(&bytes)))
        .map_err(|cause| Error { path: path.to_owned(), cause })
}

#[cfg(test)]
mod tests {
    use tempfile::NamedTempFile;

    use super::*;

    fn section(label: &str, body: &str) -> String {
        format!("-----BEGIN {label}-----\r\n{body}\r\n-----END {label}-----\r\n")
    }

    fn file(bytes: impl AsRef<[u8]>) -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        file
    }

    #[test]
    fn a_file_is_read_however_an_editor_saved_it() {
        let text = section("CERTIFICATE", "AQID") + &section("PRIVATE KEY", "BAUG");
        let marked = format!("\u{feff}{text}");
        let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1_comment = [b"# Z\xfcrich\n", text.as_bytes()].concat();
        for saved in [marked.into_bytes(), utf16, latin1_comment].map(file) {
            let certificates = read_certificates(saved.path()).unwrap();
            assert_eq!(certificates.der, [CertificateDer::from(vec![1, 2, 3])]);
            assert!(certificates.pem.ends_with(text.as_bytes()));
            assert_eq!(read_private_key(saved.path()).unwrap(), certificates.pem);
        }
    }

    #[test]
    fn an_error_names_the_file_the_cause_and_the_remedy_and_quotes_nothing() {
        type Read = fn(&Path) -> Option<Error>;
        let certificates: Read = |path| read_certificates(path).err();
        let key: Read = |path| read_private_key(path).err();
        let old_encrypted = section("RSA PRIVATE KEY", "Proc-Type: 4,ENCRYPTED\r\n\r\nSECRET00");
        for (read, text, words) in [
            (certificates, section("PRIVATE KEY", "SECRET00"), "no PEM certificate; give"),
            (certificates, section("CERTIFICATE", "SECRET\u{fffd}"), "damaged or cut short; copy"),
            (key, section("CERTIFICATE", "SECRET00"), "no PEM private key; give"),
            (key, "-----BEGIN PRIVATE KEY-----\nSECRET00\n".into(), "damaged or cut short; copy"),
            (key, section("ENCRYPTED PRIVATE KEY", "SECRET00"), "encrypted; write"),
            (key, old_encrypted, "encrypted; write"),
        ] {
            let file = file(text);
            let error = read(file.path()).unwrap().to_string();
            assert!(error.starts_with(&format!("cannot use {}: ", file.path().display())));
            assert!(error.contains(words) && !error.contains("SECRET"), "{error}");
        }
        let missing = key(Path::new("missing.pem")).unwrap().to_string();
        assert!(missing.contains("missing.pem") && missing.contains("; check the path"));
    }
}
