"""Posteriors whose distribution is the user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.report import report_page
from tests.support import SMALL, diagonal, true_bound

KEY = jax.random.key(0)


class Diagonal(nv.Distribution):
    name = "my diagonal"

    def init(self, shapes):
        return {name: (jnp.zeros(shape), jnp.zeros(shape)) for name, shape in shapes.items()}

    def draw(self, arrays, noise):
        return {name: mean + jnp.exp(rho / 2) * noise[name] for name, (mean, rho) in arrays.items()}

    def kl(self, arrays):
        return sum(jnp.sum(mean**2 + jnp.expm1(rho) - rho) / 2 for mean, rho in arrays.values())


class OneFactor(Diagonal):
    """All the weights share one more number of noise. Its KL is the bound by convexity."""

    name = "one factor"

    def init(self, shapes):
        return {
            "diagonal": super().init(shapes),
            "loadings": {name: jnp.full(shapes[name], 0.1) for name in shapes},
        }

    def noise_shapes(self, shapes):
        return {**shapes, "shared": ()}

    def draw(self, arrays, noise):
        z = super().draw(arrays["diagonal"], noise)
        return {name: z[name] + arrays["loadings"][name] * noise["shared"] for name in z}

    def kl(self, arrays):
        return (
            super().kl(arrays["diagonal"]) + sum(jnp.sum(each**2) for each in arrays["loadings"].values()) / 2
        )


@pytest.fixture(scope="module")
def own(prior, data):
    posterior, history = nv.fit(
        SMALL, prior, data, key=KEY, distribution=Diagonal(), steps=600, batch_size=64
    )
    return nv.Run(nv.certify(SMALL, prior, posterior, data, key=KEY, trials=40_000), posterior, history)


def with_arrays_of(own, distribution, data):
    objective = nv.objective(SMALL, own.prior, data, distribution=distribution)
    params, state = objective.init()
    return objective.posterior(params._replace(location=own.posterior.block.arrays), state)


def test_a_gaussian_written_by_the_user_is_certified_as_the_librarys_is(own, data):
    shifts, log_ratios = zip(*own.posterior.arrays.values(), strict=True)
    ours = diagonal(own.prior, shifts, log_ratios, own.posterior.grid_index())
    built_in = nv.certify(SMALL, own.prior, ours, data, key=KEY, trials=40_000)
    stated = own.certificate
    assert stated.kl == pytest.approx(built_in.kl, abs=1e-10)
    assert stated.empirical_error == pytest.approx(built_in.empirical_error, abs=0.008)
    assert 0 <= stated.bound - true_bound(stated) < 2e-6
    assert stated.bound < 0.25
    assert stated.sampler == "weights"
    assert sum("'my diagonal' is its author's own" in each for each in stated.assumptions) == 1


@pytest.mark.parametrize("structure", [None, {"Dense_0": nv.Taper(units=4)}])
def test_its_draws_are_measured_from_the_prior(structure, data):
    prior = nv.Prior.at_init(SMALL, KEY, input_shape=(6,), structure=structure, frozen="Dense_1/bias")
    objectives = [nv.objective(SMALL, prior, data, **each) for each in ({"distribution": Diagonal()}, {})]
    own, built_in = (each.posterior(*each.init()) for each in objectives)
    draws = jax.vmap(own.sample)(jax.random.split(KEY, 4000))
    for leaf, mean, variance in zip(
        *map(jax.tree.leaves, (draws, prior.mean, built_in.variance)), strict=True
    ):
        np.testing.assert_allclose(leaf.var(axis=0), variance, rtol=0.12, atol=1e-12)
        assert (np.abs(leaf.mean(axis=0) - mean) <= 0.08 * np.sqrt(variance) + 1e-6).all()


def test_noise_may_be_shared_among_layers(prior, data):
    posterior, _ = nv.fit(SMALL, prior, data, key=KEY, distribution=OneFactor(), steps=300, batch_size=64)
    assert nv.certify(SMALL, prior, posterior, data, key=KEY, trials=5000).bound < 0.35


def test_it_is_saved_loaded_and_verified(own, data, tmp_path):
    own.save(tmp_path)
    assert nv.verify(tmp_path, data=data, distribution=Diagonal())
    assert nv.verify(tmp_path, data=data).status == "partial"
    assert "distribution=distribution" in report_page(tmp_path)
    loaded = nv.load(tmp_path, distribution=Diagonal())
    assert loaded.certificate == own.certificate
    expected = nv.predict(SMALL, own.posterior, data[0], key=KEY)
    np.testing.assert_array_equal(nv.predict(SMALL, loaded.posterior, data[0], key=KEY), expected)
    with pytest.raises(nv.InputError, match="Pass it as distribution="):
        nv.predict(SMALL, nv.load(tmp_path).posterior, data[0], key=KEY)
    with pytest.raises(nv.InputError, match="is 'my diagonal', not 'one factor'"):
        nv.verify(tmp_path, data=data, distribution=OneFactor())


def test_other_code_under_the_same_name_does_not_verify(own, data, tmp_path):
    class Dearer(Diagonal):
        def kl(self, arrays):
            return 2 * super().kl(arrays)

    class Mirrored(Diagonal):
        def draw(self, arrays, noise):
            return {name: -z for name, z in super().draw(arrays, noise).items()}

    own.save(tmp_path)
    for other in (Dearer(), Mirrored()):
        assert nv.verify(tmp_path, data=data, distribution=other).status == "failed"


@pytest.mark.parametrize(
    ("kl", "message"),
    [
        (lambda right, arrays: 0 * right, "its draws show at least"),
        (lambda right, arrays: right / 2, "its draws show at least"),
        (lambda right, arrays: -right, "gives a KL of -"),
        (lambda right, arrays: right * jnp.nan, "gives a KL of nan"),
    ],
)
def test_a_kl_that_is_too_low_is_refused(kl, message, own, data):
    class Faulty(Diagonal):
        def kl(self, arrays):
            return kl(super().kl(arrays), arrays)

    with pytest.raises(nv.InputError, match=message):
        nv.certify(SMALL, own.prior, with_arrays_of(own, Faulty(), data), data, key=KEY)


def test_a_draw_without_noise_is_refused(own, data):
    class Point(Diagonal):
        def draw(self, arrays, noise):
            return {name: mean for name, (mean, _) in arrays.items()}

    with pytest.raises(nv.InputError, match="its draws show at least"):
        nv.certify(SMALL, own.prior, with_arrays_of(own, Point(), data), data, key=KEY)


def test_code_that_has_changed_since_training_is_refused(own, data):
    class Scaled(Diagonal):
        factor = 1.0

        def draw(self, arrays, noise):
            return super().draw(arrays, {name: self.factor * each for name, each in noise.items()})

    distribution = Scaled()
    posterior = with_arrays_of(own, distribution, data)
    distribution.factor = 2.0
    with pytest.raises(nv.InputError, match="has changed since"):
        nv.certify(SMALL, own.prior, posterior, data, key=KEY)


def test_what_it_cannot_do_is_refused_in_words(own, run, data):
    class Partial(Diagonal):
        def draw(self, arrays, noise):
            return dict(list(super().draw(arrays, noise).items())[1:])

    class Flat(Diagonal):
        def noise_shapes(self, shapes):
            return dict.fromkeys(shapes, ())

    prior = own.prior

    def fit(prior=prior, **options):
        return nv.fit(SMALL, prior, data, key=KEY, steps=2, **options)

    for call, message in [
        (lambda: fit(distribution=Diagonal), "an instance of a subclass"),
        (lambda: fit(distribution=Flat()), "its KL is infinite"),
        (lambda: fit(distribution=Partial()), "differs in Dense_0/bias"),
        (lambda: fit(distribution=Diagonal(), trains="mean"), "neither coordinates= nor trains="),
        (lambda: fit(distribution=Diagonal(), start=run.posterior), "starts from its init"),
        (lambda: fit(start=own.posterior), "another distribution"),
        (lambda: fit(nv.variants.with_dropout(prior, 0.1), distribution=Diagonal()), "without dropout"),
        (lambda: nv.deterministic.single_draw(SMALL, prior, own.posterior, data, key=KEY), "its density"),
        (lambda: nv.next_prior(own.posterior, fresh_examples=True), "library's Gaussian posteriors"),
        (lambda: own.posterior.mean, "does not know the moments"),
    ]:
        with pytest.raises(nv.InputError, match=message):
            call()


def test_training_goes_on_from_a_posterior_of_its_own(own, data):
    objective = nv.objective(SMALL, own.prior, data, distribution=Diagonal())
    resumed = objective.posterior(*objective.refreshed(*objective.init(own.posterior)))
    assert resumed.fingerprint() == own.posterior.fingerprint()
