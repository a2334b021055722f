//! One connection, as a stream of messages.

use std::io;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::wire::{self, BANNER, FRAME_LIMIT, HANDSHAKE_LIMIT, Message, WireError};

const READ_SIZE: usize = 4 << 10;

#[derive(Debug, thiserror::Error)]
pub(super) enum LinkError {
    #[error("the connection was closed")]
    Closed,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("a message came out of turn")]
    OutOfTurn,
    #[error("something other than a Sidestep rendezvous answers there")]
    Foreign,
    #[error("rank 0 speaks another format; all ranks need the same Sidestep release")]
    OtherRelease,
    #[error("what listens there does not know the secret")]
    Impostor,
    #[error("{0}")]
    Refused(String),
}

/// TCP, or the pipe by which rank 0 talks to its own server.
pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

pub(super) struct Link {
    stream: Box<dyn Stream>,
    received: BytesMut,
    limit: usize,
}

impl Link {
    pub(super) fn new(stream: impl Stream) -> Self {
        Self { stream: Box::new(stream), received: BytesMut::new(), limit: HANDSHAKE_LIMIT }
    }

    /// Allows long frames, now that the other side is known to belong to the job.
    pub(super) fn admitted(self) -> Self {
        Self { limit: FRAME_LIMIT, ..self }
    }

    pub(super) async fn send_banner(&mut self) -> Result<(), LinkError> {
        Ok(self.stream.write_all(BANNER).await?)
    }

    /// Comes before anything is sent, so that another program on the port is never written to.
    pub(super) async fn expect_banner(&mut self) -> Result<(), LinkError> {
        for (index, &expected) in BANNER.iter().enumerate() {
            if self.received.is_empty() {
                self.fill().await?;
            }
            if self.received.split_to(1)[0] != expected {
                let is_format = index + 1 == BANNER.len();
                return Err(if is_format { LinkError::OtherRelease } else { LinkError::Foreign });
            }
        }
        Ok(())
    }

    pub(super) async fn send(&mut self, message: &Message) -> Result<(), LinkError> {
        // Not a vectored write, which could raise SIGPIPE in a C program.
        Ok(self.stream.write_all(&wire::encode(message, self.limit)?).await?)
    }

    /// Loses nothing if it is cancelled.
    pub(super) async fn receive(&mut self) -> Result<Message, LinkError> {
        loop {
            match wire::decode(&mut self.received, self.limit)? {
                Some(message) => return Ok(message),
                None => self.fill().await?,
            }
        }
    }

    /// Reads until the other side closes too. Closing over unread bytes would reset the
    /// connection, and could lose the last message sent.
    pub(super) async fn close(mut self) {
        let _ = self.stream.shutdown().await;
        while self.fill().await.is_ok() {
            self.received.clear();
        }
    }

    async fn fill(&mut self) -> Result<(), LinkError> {
        self.received.reserve(READ_SIZE);
        match self.stream.read_buf(&mut self.received).await? {
            0 => Err(LinkError::Closed),
            _ => Ok(()),
        }
    }
}
