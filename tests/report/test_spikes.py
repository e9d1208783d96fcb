import numpy as np

from elastic.report.spikes import spikes


def curves(steps=20_000):
    generator = np.random.default_rng(0)
    decay = 2.5 + 8 * np.exp(-np.arange(steps) / 50)
    return decay + generator.normal(0, 0.05, steps), generator.lognormal(0, 0.1, steps)


def test_noise_and_a_steep_start_are_no_spikes():
    assert spikes(*curves()) == []
    assert spikes(np.zeros(50), np.zeros(50)) == spikes(np.empty(0), np.empty(0)) == []


def test_each_spike_is_found_once_at_its_first_step():
    loss, norm = curves()
    loss[5000:5010] += np.linspace(1.5, 0, 10)
    norm[9000] *= 10
    loss[12_000:12_025] = norm[12_000:12_025] = np.nan
    norm[15_000] = np.inf  # routine under fp16
    assert spikes(loss, norm) == [5000, 9000, 12_000]
