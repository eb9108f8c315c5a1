import pytest
from federations import EXACT, Site, plain_federation
from harness import difference


@pytest.mark.long
def test_each_silo_deals_by_its_own_shares_and_the_model_is_plain_fedavgs(federation):
    made, sizes = federation("a,b"), (13, 22)
    made.serve("Site", rounds=2, **EXACT)
    own = [{"rank_shares": "3,1", "layout": "zero=1"}, {"rank_shares": "auto"}]
    for place, (silo, settings) in enumerate(zip("ab", own, strict=True)):
        made.join(silo, "Site", set={"site": place, "samples": sizes[place]}, nproc=2, **settings)
    sites = [Site(place, samples) for place, samples in enumerate(sizes)]
    assert difference(made.finish(), plain_federation(sites, 2)) < 1e-9
    assert all("--rank-shares takes a micro-batch size of 1" in made.log(silo) for silo in "ab")
