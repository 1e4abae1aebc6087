//! Serves the seeks that operators request through Redis. The committer carries them out between
//! its rounds, so that none of its commits can overwrite one.

use offramp_protocol::SeekAnswer;
use offramp_seek::Seeker;
use offramp_store::RoundStart;
use tracing::info;

use crate::CommitterService;

impl CommitterService {
    pub(crate) async fn serve_seeks(&self, round: &RoundStart) {
        let Self { queue, store, cluster, redis, presence, .. } = self;
        while presence.leads()
            && let Some(request) = redis.observe(store.take_seek().await).flatten()
        {
            let seeker = Seeker { queue, store, cluster };
            let answer = if store.now() > request.expires {
                SeekAnswer::Failed("the seek waited too long, so nothing has moved".to_owned())
            } else {
                match seeker.apply(&request.scope, request.target, round).await {
                    Ok(moves) => {
                        moves.iter().for_each(|of| info!("moved {} to {}", of.partition, of.to));
                        SeekAnswer::Moved(moves)
                    }
                    Err(error) => SeekAnswer::Failed(error.to_string()),
                }
            };
            redis.observe(store.answer_seek(&request, &answer).await);
        }
    }
}
