; A lift, as in the second planning competition's ADL track: a stop lets everyone out and in, by conditional effects.
(define (domain miconic)
  (:requirements :adl)
  (:types passenger floor)
  (:predicates (origin ?who - passenger ?floor - floor) (destin ?who - passenger ?floor - floor)
               (above ?lower ?upper - floor) (lift-at ?floor - floor)
               (boarded ?who - passenger) (served ?who - passenger))
  (:action stop
    :parameters (?floor - floor)
    :precondition (lift-at ?floor)
    :effect (forall (?who - passenger)
              (and (when (and (boarded ?who) (destin ?who ?floor)) (and (not (boarded ?who)) (served ?who)))
                   (when (and (origin ?who ?floor) (not (served ?who))) (boarded ?who)))))
  (:action up
    :parameters (?from ?to - floor)
    :precondition (and (lift-at ?from) (above ?from ?to))
    :effect (and (not (lift-at ?from)) (lift-at ?to)))
  (:action down
    :parameters (?from ?to - floor)
    :precondition (and (lift-at ?from) (above ?to ?from))
    :effect (and (not (lift-at ?from)) (lift-at ?to))))
