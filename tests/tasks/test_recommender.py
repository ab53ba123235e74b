"""Recommending from clicks, against plain NumPy on the Model's own factors."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from pyspark.ml.evaluation import RankingEvaluator

from spark_dl_ml import ConfigError, DataError, HalvingSearch, Recommender, RecommenderModel
from spark_dl_ml._tasks import recommender
from spark_dl_ml.models import HistoryEncoder, _history_encoder
from spark_dl_ml.models._history_encoder import Clicks, best_of, train_step

ITEMS = 60
QUICK = {"rank": 8, "epochs": 2, "verbose": 0, "device": "cpu"}
heavy, slow = pytest.mark.heavy, pytest.mark.slow


def walks(users=240, steps=8):
    """Each user goes through the items in turn, from a random one."""
    starts = np.random.default_rng(1).integers(ITEMS, size=users)
    rows = [(f"u{u}", int(s + t) % ITEMS, t) for u, s in enumerate(starts) for t in range(steps)]
    return pd.DataFrame(rows, columns=["user", "item", "at"]).sample(frac=1, random_state=0)


CLICKS = walks()
SEEN = CLICKS.groupby("user").item.agg(set)


@pytest.fixture(scope="module")
def model(spark, tmp_path_factory):
    """Its table is overwritten after the fit, which the Model must not notice."""
    path = str(tmp_path_factory.mktemp("clicks") / "table")
    spark.createDataFrame(CLICKS).write.parquet(path)
    stage = Recommender(timeCol="at", **QUICK).setParams(rank=16, epochs=25, learningRate=0.03)
    fitted = stage.fitOnParquet(path)
    spark.createDataFrame(CLICKS[:1]).write.parquet(path, "overwrite")
    return fitted


@pytest.fixture(scope="module")
def scores(model):
    users, items = (
        pd.DataFrame.from_dict(dict(each.collect()), orient="index")
        for each in (model.userFactors, model.itemFactors)
    )
    assert users.shape[1] == items.shape[1] == model.rank
    return users @ items.T


def lists(frame):
    return {key: [*map(tuple, entries)] for key, entries in frame.collect()}


def assert_best(found, scores, k):
    """The ratings are the highest, and are those of their entries. Ties may come in any order."""
    assert found.keys() == set(scores.index)
    for key, entries in found.items():
        names, ratings = zip(*entries, strict=True)
        assert ratings == pytest.approx(scores.loc[key].dropna().nlargest(k).tolist(), abs=1e-4)
        assert ratings == pytest.approx(scores.loc[key, list(names)].tolist(), abs=1e-4)
        assert len(set(names)) == len(names)


def unseen(scores):
    return scores.mask([[item in SEEN[user] for item in scores] for user in scores.index])


@heavy
def test_the_next_item_is_learned_and_spark_ranks_it(spark, model):
    last = CLICKS[CLICKS["at"] == 7]
    wanted = spark.createDataFrame(
        [(u, [(i + 1.0) % ITEMS]) for u, i, _ in last.values], "user string, label array<double>"
    )
    found = model.recommendForAllUsers(10)
    assert found.schema.simpleString() == (
        "struct<user:string,recommendations:array<struct<item:bigint,rating:float>>>"
    )
    ranked = found.withColumn("prediction", found.recommendations.item.cast("array<double>"))
    assert RankingEvaluator(metricName="ndcgAtK").evaluate(ranked.join(wanted, "user")) > 0.7
    assert model.history[-1]["val_ndcg"] > 0.7 > model.history[0]["val_ndcg"]


@heavy
@pytest.mark.any_spark
def test_the_best_items_and_users_are_exact(spark, model, scores):
    assert_best(lists(model.recommendForAllUsers(1000)), unseen(scores), 1000)
    assert_best(lists(model.copy().setExcludeSeen(False).recommendForAllUsers(3)), scores, 3)
    assert_best(lists(model.recommendForAllItems(3)), unseen(scores).T, 3)
    some = spark.createDataFrame([(5,), (7,), (999,)], "item int")
    assert_best(lists(model.recommendForItemSubset(some, 2)), unseen(scores).T.loc[[5, 7]], 2)
    with pytest.raises(ConfigError, match="numItems cannot be 0"):
        model.recommendForAllUsers(0)


@heavy
def test_similar_items_are_neighbours(model):
    for item, entries in lists(model.similarItems(2)).items():
        assert all(0 < min((item - n) % ITEMS, (n - item) % ITEMS) < 5 for n, _ in entries)


@heavy
def test_a_subset_serves_new_users_and_takes_new_clicks(spark, model, scores):
    own = CLICKS[CLICKS.user == "u3"]
    best = int(unseen(scores).loc["u4"].idxmax())
    rows = [("twin", item, at) for _, item, at in own.values] * 2 + [("u4", best, 0)]
    rows += [("cold", 999, 0), ("silent", None, None), ("u5", None, None), (None, 1, 1)]
    frame = spark.createDataFrame(rows, "user string, item long, at long")
    found = lists(model.recommendForUserSubset(frame, 5))
    assert found.keys() == {"twin", "u4", "cold", "silent", "u5"}
    assert_best({"u3": found["twin"], "u5": found["u5"]}, unseen(scores).loc[["u3", "u5"]], 5)
    assert not {item for item, _ in found["u4"]} & {best, *SEEN["u4"]}
    counts = CLICKS.item.value_counts()
    assert [counts[item] for item, _ in found["cold"]] == counts[:5].tolist()
    assert found["silent"] == found["cold"]


@heavy
def test_a_loaded_model_scores_pairs_as_als_does(spark, model, scores, tmp_path):
    model.save(path := tmp_path / "model [1]")
    loaded = RecommenderModel.load(path)
    loaded.write().overwrite().save(path)
    assert (loaded.history, loaded.getTimeCol()) == (model.history, "at")
    pairs = spark.createDataFrame(
        [("u1", 3), ("u1", 999), ("new", 3), (None, 3)], "user string, item int"
    )
    found = loaded.transform(pairs).toPandas().set_index(["user", "item"]).prediction
    assert (len(found), found.dropna().to_dict()) == (
        4,
        {("u1", 3): pytest.approx(scores.loc["u1", 3], abs=1e-4)},
    )
    assert RecommenderModel.load(path).setColdStartStrategy("drop").transform(pairs).count() == 1
    with pytest.raises(DataError, match="must be a number"):
        loaded.transform(pairs.withColumn("item", pairs.item.cast("string")))


@heavy
def test_a_search_on_two_workers_without_times_follows_the_confidence(spark):
    """Half of each user's clicks are noise with a tiny rating. One item is only disliked."""
    random, huge = np.random.default_rng(1), 10**30
    rows = [(u, u % 4 * 10 + int(i), 1.0) for u in range(200) for i in random.choice(10, 5, False)]
    rows += [(u, int(i), 1e-3) for u in range(200) for i in 40 + random.choice(10, 5, False)]
    rows = [(u, Decimal(huge + i), r) for u, i, r in [*rows, (0, 50, 0.0)]]
    clicks = spark.createDataFrame(rows, "`a.b` int, item decimal(38, 0), plays double")
    stage = Recommender(userCol="a.b", ratingCol="plays", numWorkers=2, **QUICK).setEpochs(12)
    maps = [{stage.learningRate: rate} for rate in (1e-6, 0.03)]
    search = HalvingSearch(estimator=stage, estimatorParamMaps=maps, minEpochs=6)
    searched = search.setMetric("val_ndcg").fit(clicks)
    assert searched.trials.status.tolist() == ["dropped", "best"]
    found = lists(searched.bestModel.recommendForAllUsers(100))
    assert np.mean([(int(own[0][0]) - huge) // 10 == u % 4 for u, own in found.items()]) > 0.95
    assert [len(found[0]), len(found[1])] == [40, 41]


@heavy
@slow
def test_duplicates_and_order_change_nothing_and_a_fit_resumes(spark, tmp_path):
    stage = Recommender(timeCol="at", checkpointPath=tmp_path, handleInvalid="skip", **QUICK)
    first = stage.fit(spark.createDataFrame(CLICKS))
    messy = spark.createDataFrame(
        [*CLICKS.values[::-1].tolist() * 2, ["u1", None, 3]], list(CLICKS)
    )
    with pytest.warns(UserWarning, match="'item' is null, NaN or infinite in 1 rows"):
        resumed = stage.setEpochs(3).fit(messy)
    assert resumed.history[:2] == first.history
    assert len(resumed.history) == 3


@heavy
@slow
def test_a_user_with_a_million_clicks(spark):
    rows = spark.range(1_000_300).selectExpr(
        "if(id < 1e6, -1, id % 50) user", "id % 200003 item", "id at"
    )
    model = Recommender(timeCol="at", **QUICK).setEpochs(1).fit(rows)
    found = lists(model.recommendForAllUsers(4))
    assert (len(found), found[-1], len(found[0])) == (51, [], 4)


@pytest.mark.parametrize(
    ("rows", "params", "message"),
    [
        ([(1, 1), (2, 1)], {}, "from 2 to 3 items .* has 1"),
        pytest.param([(1, n) for n in range(4)], {}, "from 2 to 3 items .* has more", marks=slow),
        pytest.param([(1, 1), (2, 2)], {}, "No user has clicked two", marks=slow),
        ([(1, 1), (None, 2)], {}, "'user' is null.* in 1 rows"),
        ([(1, 1)], {"itemCol": "rating"}, "'rating' of their own"),
        ([(1, 1)], {"timeCol": "word"}, "'word', of type string"),
        ([(1, 1)], {"itemCol": "itme"}, "'itme', which does not exist"),
    ],
)
def test_clicks_that_cannot_work_are_refused(spark, monkeypatch, rows, params, message):
    monkeypatch.setattr(recommender, "MOST_ITEMS", 3)
    clicks = spark.createDataFrame(rows, "user int, item int").selectExpr("*", "'a' word")
    with pytest.raises(DataError, match=message):
        Recommender(**params).fit(clicks)


@pytest.mark.parametrize("overlap", [0, 50])
def test_pieces_have_each_click_as_a_target_once(spark, overlap):
    sizes = [1, 2, 3, 100, 101, 700]
    histories = [(n, [*range(1000 * n, 1001 * n)], [1.0] * n) for n in sizes]
    frame = spark.createDataFrame(histories, "user int, items array<int>, ratings array<float>")
    pieces = recommender._pieces(frame, overlap, validated_share=1).collect()
    targets = [item for each in pieces if not each.held_out for item in each.items[each.first :]]
    expected = (own[bool(overlap) : -1 if n > 2 else None] for n, own, _ in histories if n > 1)
    assert sorted(targets) == [item for each in expected for item in each]
    assert {each.items[-1] for each in pieces if each.held_out} == {1001 * n - 1 for n in sizes[2:]}


def network(items, is_ordered=True):
    torch.manual_seed(0)
    return HistoryEncoder(np.arange(items, 0, -1), 8, is_ordered, 1.0, 3.0)


@pytest.mark.parametrize("k", [1, 3, 700])
def test_blocks_give_the_top_of_the_whole_product(monkeypatch, k):
    monkeypatch.setattr(_history_encoder, "_SCORES_AT_ONCE", 4 * 256)
    net, queries = network(1000), torch.randn(4, 8) * 30
    whole = (queries @ net.item_factors().T).detach()
    seen = whole.topk(2).indices
    left_out = Clicks(seen.flatten(), torch.ones(8), torch.full((4,), 2))
    values, items = best_of(net.score_blocks(queries, left_out), k)
    torch.testing.assert_close(values, whole.topk(k + 2).values[:, 2:])
    torch.testing.assert_close(whole.gather(1, items), values)


def test_validation_equals_a_plain_softmax_and_ndcg():
    net, items = network(30).eval(), torch.tensor([[3, 9, 0], [5, 1, -1]])
    found = train_step(net, (items, torch.ones(2, 3), torch.zeros(2)))
    earlier, last = torch.tensor([[3, 9], [5, -1]]), torch.tensor([0, 1])
    scores = net(earlier, torch.ones(2, 2)) @ net.item_factors().T
    scores[[0, 0, 1], [3, 9, 5]] = -torch.inf
    places = (scores.argsort(descending=True) == last[:, None]).nonzero()[:, 1]
    torch.testing.assert_close(found["loss"], torch.nn.functional.cross_entropy(scores, last))
    torch.testing.assert_close(found["ndcg"], (1 / torch.log2(places + 2)).mean())


@pytest.mark.parametrize("is_ordered", [True, False])
def test_a_step_touches_only_its_own_and_the_drawn_items(is_ordered):
    net = network(100_000, is_ordered)
    train_step(net, (torch.arange(40).view(2, 20), torch.ones(2, 20), torch.ones(2)))[
        "loss"
    ].backward()
    assert net.clicked.weight.grad.coalesce().indices().tolist() == [[*range(40)]]
    assert net.offered.weight.grad.coalesce().indices().numel() <= 40 + 512


@slow
@pytest.mark.gpu
def test_a_gpu_trains_and_recommends_as_the_cpu_does(spark):
    model = Recommender(timeCol="at", **QUICK).setDevice("cuda").fit(spark.createDataFrame(CLICKS))
    on_gpu, on_cpu = (lists(model.setDevice(d).recommendForAllUsers(1)) for d in ("cuda", "cpu"))
    assert [on_gpu[user][0][1] for user in on_cpu] == pytest.approx(
        [rating for ((_, rating),) in on_cpu.values()], abs=1e-3
    )


@heavy
@slow
def test_reg_param_shrinks_the_factors_and_batch_size_and_seed_change_them(spark):
    clicks, stage = spark.createDataFrame(CLICKS), Recommender(**QUICK)

    def factors(**params):
        return stage.copy().setParams(**params).fit(clicks).getModel().offered.weight

    usual = factors()
    assert torch.equal(factors(), usual)
    assert factors(regParam=100).norm() < usual.norm() / 2
    assert not torch.equal(factors(batchSize=64), usual)
    assert not torch.equal(factors(seed=1), usual)
