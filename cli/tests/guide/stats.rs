use opdock_sdk::Call;
use opdock_sdk::ops::{BatchNormStats, opdock_batch_norm_stats_args};

fn batch_norm_stats(call: &Call, args: &opdock_batch_norm_stats_args) -> Result {
    let _chip: &Chip = call.try_device()?; // For your driver's state.
    let shape = args.input.shape();
    let inner = shape[2..].iter().product::<i64>() as usize;
    let mut channels = vec![Vec::new(); shape[1] as usize];
    for (index, value) in call.read(args.input)?.into_iter().enumerate() {
        channels[index / inner % shape[1] as usize].push(value);
    }
    let statistics = channels.iter().map(|values| {
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count;
        if values.is_empty() { (0.0, 0.0) } else { (mean, 1.0 / (variance + args.eps).sqrt()) }
    });
    let (means, invstds): (Vec<_>, Vec<_>) = statistics.unzip();
    call.write(args.mean, &means)?;
    call.write(args.invstd, &invstds)
}
