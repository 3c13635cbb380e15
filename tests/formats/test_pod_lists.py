"""Lists of pods and VMs as kubectl and spreadsheets save them."""

import pytest

from jaxsched import InputError, InputWarning
from jaxsched.formats.instances import read_named_instances
from jaxsched.formats.tables import TableOptions

GI = 2**30


def read(path, capacity="cpu=16,memory=64Gi", format=None):
    (named,) = read_named_instances(path, "vector-packing", None, capacity, None, TableOptions(format))
    return named.task_names, named.instance.sizes.tolist()


def test_the_requests_of_a_pods_containers_add_up(saved):
    text = "NAME  CPU  MEMORY\nweb  500m,100m  2Gi,512Mi\ndb  1,2  8Gi\ndns  <none>  <none>,1Gi\n"
    with pytest.warns(InputWarning, match="first in row 4"):
        assert read(saved(text), format="spaces")[1] == [[0.6, 2.5 * GI], [3, 8 * GI], [0, GI]]


def test_a_comma_that_may_be_either_is_refused(saved):
    with pytest.raises(InputError, match="row 3: CPU '1,2' may be a decimal or the requests of two containers"):
        read(saved("NAME  CPU  MEMORY\nweb  1  2Gi\ndb  1,2  8Gi\n"), format="spaces")
    with pytest.raises(InputError, match="row 2: cpu '2,4' may be"):
        read(saved('pod,cpu,memory\ndb,"2,4",8Gi\n'))
    assert read(saved('pod,cpu\ndb,"2,5"\ndns,"0,5"\n'), "cpu=4")[1] == [[2.5], [0.5]]
    with pytest.raises(InputError, match="row 3: memory"):
        read(saved("name;cpu;memory\nweb;0,5;2Gi\ndb;1;8Gi,1Gi\n"))


def test_pods_are_named_by_their_own_column_and_not_by_the_first(saved):
    assert read(saved("namespace,pod,cpu,memory\nprod,web,1,2Gi\nprod,db,2,3Gi\n"))[0] == ["web", "db"]


def test_a_resource_called_total_is_kept(saved):
    path = saved("name,cpu,gpu,total memory\na,1,1,2\nb,3,1,4\n")
    assert read(path, "cpu=4,gpu=8,total memory=8")[1] == [[1, 1, 2], [3, 1, 4]]


def test_a_spreadsheets_dash_is_no_request(saved):
    with pytest.warns(InputWarning, match="gpu is empty in 1 of 2 rows"):
        assert read(saved("vm,gpu\na,-\nb,2\n"), "gpu=8")[1] == [[0], [2]]
    assert read(saved("vm,cpu\n,-\nb,2\n"), "cpu=8")[1] == [[2]]
    with pytest.raises(InputError, match="row 2: cpu '' is empty"):
        read(saved("vm,cpu\na,\nb,2\n"), "cpu=8")


def test_millicores_against_a_capacity_in_millicores_with_no_unit_are_refused(saved):
    path = saved("pod,cpu\ndb,2\nweb,500m\n")
    with pytest.raises(InputError, match="row 3: cpu '500m' is in thousandths.*cpu=96000m"):
        read(path, "cpu=96000")
    assert read(path, "cpu=96000m")[1] == read(path, "cpu=1024")[1] == [[2], [0.5]]
    assert read(saved("pod,cpu\ndns,3m\n"), "cpu=96")[1] == [[0.003]]


def test_instances_are_counted_and_pods_that_have_ended_are_not(saved):
    text = 'pod,Status,cpu,init_cpu,instances\nweb,Running,1,,2\nseed,Completed,9,,1\ndb,Pending,2,"500m,3",1\n'
    assert read(saved(text), "cpu=4") == (["web", "web", "db"], [[1], [1], [3]])


@pytest.mark.parametrize(
    "text",
    [
        "NODE,POD,CPU\n*,*,5\noak,*,5\noak,web,3\noak,db,2\n",
        "NODE,POD,CONTAINER,CPU\noak,*,*,5\noak,web,*,3\noak,web,app,2\noak,web,log,1\noak,db,*,2\noak,db,sql,2\n",
    ],
)
def test_starred_subtotals_are_no_pods(saved, text):
    assert read(saved(text), "cpu=4") == (["web", "db"], [[3], [2]])
