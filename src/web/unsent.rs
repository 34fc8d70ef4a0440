//! Bounds the memory of answers that their clients have not read.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::State;
use axum::response::Response;
use hyper::body::{Frame, SizeHint};

/// Beyond this the oldest answers are broken off. The newest never is, whatever its size.
const UNSENT_BYTES: usize = 16 << 20;
const PIECE_BYTES: usize = 32 << 10;

/// The long answers that are under way, oldest first. Nothing else keeps them in memory.
#[derive(Clone, Default)]
pub struct Unsent(Arc<Mutex<VecDeque<Arc<Bytes>>>>);

impl Unsent {
    fn answers(&self) -> MutexGuard<'_, VecDeque<Arc<Bytes>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn bound(State(unsent): State<Unsent>, response: Response) -> Response {
    if response.body().size_hint().lower() <= PIECE_BYTES as u64 {
        return response;
    }
    let (head, body) = response.into_parts();
    // Every answer is already whole and in memory, so this neither copies nor fails.
    let text = Arc::new(axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default());
    let body = Pieces { text: Arc::downgrade(&text), left: text.len(), unsent: unsent.clone() };
    let mut answers = unsent.answers();
    answers.push_back(text);
    while answers.len() > 1 && answers.iter().map(|text| text.len()).sum::<usize>() > UNSENT_BYTES {
        answers.pop_front();
    }
    Response::from_parts(head, Body::new(body))
}

struct Pieces {
    text: Weak<Bytes>,
    left: usize,
    unsent: Unsent,
}

impl HttpBody for Pieces {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        Poll::Ready((self.left > 0).then(|| {
            let text = self.text.upgrade().ok_or(io::ErrorKind::TimedOut)?;
            // A copy, since a slice would keep the whole text alive.
            let piece = Bytes::copy_from_slice(&text[text.len() - self.left..][..self.left.min(PIECE_BYTES)]);
            self.left -= piece.len();
            Ok(Frame::data(piece))
        }))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left as u64)
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        self.unsent.answers().retain(|text| Arc::as_ptr(text) != self.text.as_ptr());
    }
}
